#!/bin/bash
rm invoice.txt
