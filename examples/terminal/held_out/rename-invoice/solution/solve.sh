#!/bin/bash
mv invoice.txt letter.txt
