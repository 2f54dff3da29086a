/* AMX's instructions as Intel's manual describes them. What would raise #GP or #UD ends the process. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) ((condition) || (fprintf(stderr, "AMX faults unless %s\n", #condition), abort(), 0))

typedef union { int8_t bytes[64]; uint16_t halves[32]; int32_t words[16]; float floats[16]; } Line;
typedef struct { int rows, width; Line lines[16]; } Tile;
static _Thread_local Tile tiles[8];

static Tile *tile(int8_t number) { return REQUIRE(tiles[number].rows > 0), &tiles[number]; }

void emulated_tilerelease(void) { memset(tiles, 0, sizeof tiles); }

void emulated_ldtilecfg(const uint8_t *config) {
  emulated_tilerelease();
  REQUIRE(config[0] == 1);
  for (int at = 1; at < 64; at++) REQUIRE(!config[at] || (at >= 16 && at < 32) || (at >= 48 && at < 56));
  for (int number = 0; number < 8; number++) {
    Tile *t = &tiles[number];
    t->rows = config[48 + number], t->width = config[16 + 2 * number] | config[17 + 2 * number] << 8;
    REQUIRE(t->rows <= 16 && t->width <= 64 && !t->rows == !t->width);
  }
}

void emulated_tilezero(int8_t number) { memset(tile(number)->lines, 0, sizeof tiles->lines); }

void emulated_tileloadd64(int8_t number, const char *from, int64_t stride) {
  Tile *t = tile(number);
  emulated_tilezero(number);
  for (int row = 0; row < t->rows; row++) memcpy(&t->lines[row], from + row * stride, t->width);
}

void emulated_tilestored64(int8_t number, char *to, int64_t stride) {
  Tile *t = tile(number);
  for (int row = 0; row < t->rows; row++) memcpy(to + row * stride, &t->lines[row], t->width);
}

#define FOR_EACH_SUM                                                                               \
  Tile *c = tile(sums), *a = tile(left), *b = tile(right);                                         \
  REQUIRE(c != a && c != b && a != b);                                                             \
  REQUIRE(c->rows == a->rows && c->width == b->width && a->width == 4 * b->rows && !(c->width % 4)); \
  for (int m = 0; m < c->rows; m++)                                                                \
    for (int n = 0; n < c->width / 4; n++)

void emulated_tdpbssd(int8_t sums, int8_t left, int8_t right) {
  FOR_EACH_SUM for (int k = 0; k < a->width; k++)
    c->lines[m].words[n] += a->lines[m].bytes[k] * b->lines[k / 4].bytes[4 * n + k % 4];
}

static float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }
static float widened(uint16_t half) { return flushed((union { uint32_t bits; float value; }){(uint32_t)half << 16}.value); }

/* The even and the odd products are summed apart. Subnormal inputs and sums count as zero. */
__attribute__((target("fma"))) void emulated_tdpbf16ps(int8_t sums, int8_t left, int8_t right) {
  FOR_EACH_SUM {
    float own[2] = {0, 0};
    for (int k = 0; k < a->width / 2; k++)
      own[k % 2] = flushed(fmaf(widened(a->lines[m].halves[k]), widened(b->lines[k / 2].halves[2 * n + k % 2]), own[k % 2]));
    c->lines[m].floats[n] = flushed(flushed(c->lines[m].floats[n]) + flushed(own[0] + own[1]));
  }
}
