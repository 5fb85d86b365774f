/* Data packed into strings: raw bytes, Base64 and WAV. */
#ifndef KILN_TEXT_ENCODINGS_H
#define KILN_TEXT_ENCODINGS_H

#include "text.h"

/* How many elements of `width` bytes each string holds. It must be the same whole number for all. */
KILN_API kiln_status kiln_count_raw_elements(kiln_text *text, int64_t count, const kiln_handle *x, int64_t width,
                                             int64_t *elements);

/* `bytes` from each string, which is cut or padded with zeros. Each run of `swapped` bytes is reversed. */
KILN_API kiln_status kiln_decode_raw(kiln_text *text, int64_t count, const kiln_handle *x, int64_t bytes,
                                     int64_t swapped, void *y);

/* The alphabet is the one for URLs, with - and _. */
KILN_API kiln_status kiln_decode_base64(kiln_text *text, int64_t count, const kiln_handle *x, kiln_handle *y);
KILN_API kiln_status kiln_encode_base64(kiln_text *text, int64_t count, const kiln_handle *x, bool pads,
                                        kiln_handle *y);

/* Checks a file of 16-bit PCM. `facts` gets its number of frames, its number of channels and its rate. */
KILN_API kiln_status kiln_open_wav(kiln_text *text, const kiln_handle *file, int64_t *facts, kiln_handle *samples);

/* Missing frames are silence, and missing channels repeat the last. */
KILN_API kiln_status kiln_decode_wav(kiln_text *text, const int64_t *facts, const kiln_handle *samples, int64_t frames,
                                     int64_t channels, float *y);

#endif
