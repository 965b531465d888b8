#!/bin/bash
touch invoice.txt
