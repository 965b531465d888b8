#!/bin/bash
mkdir journal
