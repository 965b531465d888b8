#!/bin/bash
cp letter.txt contacts.txt
