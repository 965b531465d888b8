#!/bin/bash
touch report.txt
