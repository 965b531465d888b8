#!/bin/bash
mv draft.txt budget.txt
