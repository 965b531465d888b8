#!/bin/bash
cp archive.txt summary.txt
