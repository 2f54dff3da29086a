/* The CPU quota of this process's control group, which is how a container is given a share of a machine. */
#define _GNU_SOURCE
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Of up to two numbers in a file, those that it has. */
static void read_numbers(const char *folder, const char *name, long *first, long *second) {
  char path[2 * PATH_MAX];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fscanf(file, "%ld %ld", first, second) < 1) *first = 0; /* "max" */
  fclose(file);
}

static long quota_of(const char *folder) {
  long quota = 0, period = 0;
  read_numbers(folder, "cpu.max", &quota, &period);
  read_numbers(folder, "cpu.cfs_quota_us", &quota, &period);
  read_numbers(folder, "cpu.cfs_period_us", &period, &period);
  return quota > 0 && period > 0 ? (quota + period - 1) / period : INT_MAX;
}

/* In cores, rounded up; INT_MAX if there is none. `groups` is /proc/self/cgroup, and `root` /sys/fs/cgroup. */
int fmm_cpu_quota(const char *groups, const char *root) {
  long least = INT_MAX;
  FILE *file = fopen(groups, "re");
  if (!file) return least;
  for (char line[PATH_MAX], folder[2 * PATH_MAX]; fgets(line, sizeof line, file);) {
    char *rest = line;
    strsep(&rest, ":");
    char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
    if (!group) continue;
    bool unified = !*controllers, has_cpu = unified;
    for (char *name; (name = strsep(&controllers, ","));) has_cpu |= !strcmp(name, "cpu");
    if (!has_cpu) continue;
    /* Every group above limits it too. In a container, the root is often its own group, and the path does not exist. */
    for (char *end = strchr(group, 0); end; end = strrchr(group, '/')) {
      *end = 0;
      snprintf(folder, sizeof folder, "%s%s%s", root, unified ? "" : "/cpu", group);
      long cores = quota_of(folder);
      if (cores < least) least = cores;
    }
  }
  fclose(file);
  return least;
}
