#!/bin/bash
cp cache.txt server.txt
