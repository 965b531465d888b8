#!/bin/bash
touch summary.txt
