#!/bin/bash
touch contacts.txt
