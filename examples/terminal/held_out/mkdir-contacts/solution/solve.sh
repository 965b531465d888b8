#!/bin/bash
mkdir contacts
