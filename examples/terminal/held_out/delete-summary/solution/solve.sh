#!/bin/bash
rm summary.txt
