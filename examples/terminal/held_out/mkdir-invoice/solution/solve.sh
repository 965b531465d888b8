#!/bin/bash
mkdir invoice
