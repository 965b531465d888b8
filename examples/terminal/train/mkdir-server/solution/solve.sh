#!/bin/bash
mkdir server
