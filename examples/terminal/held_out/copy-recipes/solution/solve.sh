#!/bin/bash
cp recipes.txt archive.txt
