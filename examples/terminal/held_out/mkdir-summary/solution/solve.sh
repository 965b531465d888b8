#!/bin/bash
mkdir summary
