#!/bin/bash
mv metrics.txt journal.txt
