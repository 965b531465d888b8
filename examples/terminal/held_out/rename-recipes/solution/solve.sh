#!/bin/bash
mv recipes.txt archive.txt
