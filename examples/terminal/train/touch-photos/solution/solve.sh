#!/bin/bash
touch photos.txt
