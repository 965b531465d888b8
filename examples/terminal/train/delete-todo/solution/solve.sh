#!/bin/bash
rm todo.txt
