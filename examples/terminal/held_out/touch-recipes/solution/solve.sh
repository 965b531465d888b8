#!/bin/bash
touch recipes.txt
