#!/bin/bash
mv notes.txt draft.txt
