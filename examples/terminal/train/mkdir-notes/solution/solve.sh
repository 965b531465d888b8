#!/bin/bash
mkdir notes
