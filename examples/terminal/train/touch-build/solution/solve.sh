#!/bin/bash
touch build.txt
