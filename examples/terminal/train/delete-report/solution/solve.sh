#!/bin/bash
rm report.txt
