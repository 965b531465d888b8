#!/bin/bash
mv cache.txt server.txt
