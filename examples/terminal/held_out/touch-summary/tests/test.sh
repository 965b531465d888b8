#!/bin/bash
holds() { [ "$(cat "$1")" = "The $2 file." ]; }

if holds README other && [ -f summary.txt ] && [ ! -s summary.txt ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
