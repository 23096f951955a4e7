# Marks the C header's plain comments for Doxygen, which reads only those that start with /**.
# The first describes the file.
s|^/\* |/** @file\n * |
# One that follows code on its line describes that code.
s|([^ \n] +)/\* |\1/**< |g
# One that code follows at once describes that code. The others are headings.
s#/\* (([^*]|\*[^/])*\*/\n[^\n])#/** \1#g
