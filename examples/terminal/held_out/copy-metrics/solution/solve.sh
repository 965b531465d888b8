#!/bin/bash
cp metrics.txt journal.txt
