/* Elementwise work beside a layer. The compiler writes a function for each distinct expression. */
#ifndef KILN_MAP_H
#define KILN_MAP_H

#include "common.h"

/* Row i begins at values + i * row. */
typedef struct {
    float *values;
    ptrdiff_t row;
} kiln_matrix;

/* A matrix that may be broadcast: row i of the result reads its row i / repeat % period, and zeros past `columns`. A
 * function knows which of these apply to each of its operands. */
typedef struct {
    kiln_matrix matrix;
    ptrdiff_t repeat, period, columns;
} kiln_operand;

enum { KILN_MOST_OPERANDS = 8 };

/* Computes a block of a result, whose first element is at `y`. After a layer, that is also where its input is. */
typedef void kiln_map_function(const kiln_operand *operands, kiln_range rows, kiln_range columns, float *y,
                               ptrdiff_t y_row);

typedef struct {
    kiln_map_function *function; /* Or NULL. */
    const kiln_operand *operands;
    int operand_count;
} kiln_map;

KILN_INLINE void kiln_apply(const kiln_map *map, kiln_range rows, kiln_range columns, float *y, ptrdiff_t y_row) {
    if (!map->function) return;
    const ptrdiff_t width = columns.end - columns.begin;
    if (map->operand_count == 0 && width == y_row) /* One long row fills more vectors than many short ones. */
        map->function(NULL, (kiln_range){0, 1}, (kiln_range){0, (rows.end - rows.begin) * width}, y, 0);
    else
        map->function(map->operands, rows, columns, y, y_row);
}

#endif
