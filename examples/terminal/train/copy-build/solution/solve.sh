#!/bin/bash
cp build.txt cache.txt
