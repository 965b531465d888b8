#!/bin/bash
cp backup.txt build.txt
