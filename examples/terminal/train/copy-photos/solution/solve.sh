#!/bin/bash
cp photos.txt backup.txt
