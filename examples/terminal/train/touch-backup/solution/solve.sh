#!/bin/bash
touch backup.txt
