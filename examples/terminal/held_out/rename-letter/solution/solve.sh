#!/bin/bash
mv letter.txt contacts.txt
