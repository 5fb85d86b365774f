/* The CPU quota of a Linux container. Threads beyond it would use it up early, and then all be stopped together. */
#ifndef KILN_CGROUPS_H
#define KILN_CGROUPS_H

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common.h"

enum { KILN_LONGEST_PATH = 1024 };

/* The text is empty if the file cannot be read. fopen would allocate. */
static inline char *kiln_read_text(const char *folder, const char *name, char *text, size_t room) {
    char path[KILN_LONGEST_PATH + 32];
    snprintf(path, sizeof path, "%s%s", folder, name);
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    const ssize_t length = file < 0 ? 0 : read(file, text, room - 1);
    if (file >= 0) close(file);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

/* Version 2 keeps the quota and its period in one file, and version 1 in two. No quota reads as "max" or -1. */
static inline int kiln_cpus_in_group(const char *folder, int cpus) {
    char text[64], *rest;
    long long quota = strtoll(kiln_read_text(folder, "/cpu.max", text, sizeof text), &rest, 10);
    long long period = strtoll(rest, NULL, 10);
    if (!*text) {
        quota = strtoll(kiln_read_text(folder, "/cpu.cfs_quota_us", text, sizeof text), NULL, 10);
        period = strtoll(kiln_read_text(folder, "/cpu.cfs_period_us", text, sizeof text), NULL, 10);
    }
    return quota > 0 && period > 0 && quota / period < cpus ? (int)((quota + period - 1) / period) : cpus;
}

static inline bool kiln_lists_cpu(const char *controllers) {
    for (const char *at = controllers; (at = strstr(at, "cpu")); at++)
        if ((at == controllers || at[-1] == ',') && (at[3] == ',' || at[3] == '\0')) return true;
    return false;
}

/* `membership` is a file with a line `number:controllers:path` for each hierarchy, and those are mounted under `mounts`.
 * Every group up to the root may have a quota. In a container the root is often its own group, whatever the path says.
 */
static inline int kiln_cpus_within_quota(const char *membership, const char *mounts, int cpus) {
    char text[4096], folder[KILN_LONGEST_PATH], *later;
    kiln_read_text(membership, "", text, sizeof text);
    for (char *line = strtok_r(text, "\n", &later); line; line = strtok_r(NULL, "\n", &later)) {
        char *controllers = strchr(line, ':'), *path = controllers ? strchr(++controllers, ':') : NULL;
        if (!path) continue;
        *path++ = '\0';
        if (*controllers && !kiln_lists_cpu(controllers)) continue;
        const int root = snprintf(folder, sizeof folder, "%s%s", mounts, *controllers ? "/cpu" : "");
        snprintf(folder + root, sizeof folder - root, "%s/", path[0] && path[1] ? path : "");
        for (char *last; (last = strrchr(folder + root, '/'));) {
            *last = '\0';
            cpus = kiln_cpus_in_group(folder, cpus);
        }
    }
    return cpus;
}

#endif
