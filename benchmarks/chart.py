#!/usr/bin/env python
"""Draws the bold ratios of docs/performance.md: how many times faster than the best peer each model runs.

chart.py docs/performance.md > docs/performance.svg
"""

import re
import sys
from pathlib import Path

ROW, LEFT, UNIT = 24, 150, 80
rows = re.findall(r"^\| `(\w+)` \|.*\| \*\*([\d.]+)\*\* \|", Path(sys.argv[1]).read_text(), re.MULTILINE)
height = ROW * (len(rows) + 1)
print(f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" font-family="sans-serif" font-size="13">')
print('<rect width="100%" height="100%" fill="white"/>')
for row, (name, ratio) in enumerate(sorted(rows, key=lambda row: -float(row[1]))):
    top, width = ROW * row, round(UNIT * float(ratio))
    print(f'<text x="{LEFT - 8}" y="{top + 17}" text-anchor="end">{name}</text>')
    print(f'<rect x="{LEFT}" y="{top + 4}" width="{width}" height="17" fill="#c2571a"/>')
    print(f'<text x="{LEFT + width + 6}" y="{top + 17}">{ratio}x</text>')
print(f'<path d="M{LEFT + UNIT} 0 V{height - ROW}" stroke="black" stroke-dasharray="3"/>')
print(f'<text x="{LEFT + UNIT}" y="{height - 7}" text-anchor="middle">the best peer</text></svg>')
