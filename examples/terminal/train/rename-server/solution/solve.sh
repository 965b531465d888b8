#!/bin/bash
mv server.txt notes.txt
