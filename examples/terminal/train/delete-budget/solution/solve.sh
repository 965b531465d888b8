#!/bin/bash
rm budget.txt
