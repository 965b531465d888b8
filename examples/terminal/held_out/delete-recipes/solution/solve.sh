#!/bin/bash
rm recipes.txt
