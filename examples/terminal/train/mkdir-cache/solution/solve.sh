#!/bin/bash
mkdir cache
