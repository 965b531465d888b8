#!/bin/bash
holds() { [ "$(cat "$1")" = "The $2 file." ]; }

if holds README other && [ -d build ]; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
