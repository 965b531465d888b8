#!/bin/bash
rm metrics.txt
