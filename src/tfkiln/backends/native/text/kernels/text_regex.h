/* Regular expressions with RE2's meaning, as tables that automata.py builds.
 *
 * The pattern is a graph with a node for each place where it takes a character, and the edges that leave a node are in
 * the order that a backtracking matcher would try them. A string is read twice. A deterministic automaton first runs
 * over it backwards, and notes at each byte which nodes can still lead to a match from there. The search then runs
 * forwards, and at each node takes the first edge that leads to such a node. It never has to go back, so finding all
 * the matches and their groups takes time in proportion to the string.
 */
#ifndef KILN_TEXT_REGEX_H
#define KILN_TEXT_REGEX_H

#include "text_utf8.h"

/* `contexts` has a bit for each pair of neighbours between which the edge may be taken, which is how ^, $ and \b work.
 * `saves` has a bit for the start and one for the end of each group that is there. Node 0 is where a match begins, and
 * an edge back to it ends the match. */
typedef struct {
    int32_t node, contexts, saves;
} kiln_regex_edge;

typedef struct {
    kiln_code_ranges classes; /* Characters that the pattern cannot tell apart. Class 0 is for malformed bytes. */
    int64_t class_count;
    const uint16_t *earlier; /* For each state and class, the state before such a character. The end is state 0. */
    const uint16_t *starts;  /* For each state, the contexts in which a match begins there. */
    int64_t set_bytes;
    const uint8_t *viable; /* For each state, the set of nodes that can lead to a match. */
    const int32_t *first_edges;
    const void *edges;
} kiln_regex;

/* Where each string's states lie in the work space: one for each byte, and one for the end. */
KILN_API kiln_status kiln_place_states(kiln_text *text, int64_t count, const kiln_handle *x, int64_t *splits);

/* Whether a match begins at the start of each string. */
KILN_API kiln_status kiln_match(kiln_text *text, int64_t count, const kiln_handle *x, kiln_regex regex,
                                const int64_t *splits, uint16_t *states, bool *y);

/* In `rewrite`, a backslash comes before a group's digit or before another backslash. */
KILN_API kiln_status kiln_replace(kiln_text *text, int64_t count, const kiln_handle *x, kiln_regex regex,
                                  const kiln_handle *rewrite, bool everywhere, const int64_t *splits, uint16_t *states,
                                  kiln_handle *y);

/* For the pattern that is one class of ASCII characters, replaced everywhere by nothing or by one byte. `matches` has
 * an element for each of the 256 bytes. */
KILN_API kiln_status kiln_replace_bytes(kiln_text *text, int64_t count, const kiln_handle *x, const bool *matches,
                                        const kiln_handle *rewrite, kiln_handle *y);

#endif
