"""The colours of all that Python draws: Okabe and Ito's hues, which suit colour blindness."""

BLUE, ORANGE, GREEN, VERMILION = "#0072b2", "#e69f00", "#009e73", "#d55e00"
SKY, PURPLE, YELLOW = "#56b4e9", "#cc79a7", "#f0e442"
DARK_RED, DARK_GREEN = "#b84a00", "#007a59"  # dark enough for text on white
INK, DARK_GREY, GREY, LIGHT_GREY = "#1f2429", "#626b75", "#8a9099", "#c4c8ce"
PALE_BLUE, PALE_GREY, GRID = "#c3dff2", "#e2e4e7", "#eef0f2"

SERIES = (BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY, INK)  # for marks on white
FILLS = (SKY, ORANGE, GREEN, PURPLE, YELLOW, VERMILION)  # black text can be read on each
