// A checked layer in C99, on plain processes.
//
//     cc -std=c99 c_layer.c $(pkg-config --cflags --libs hmoe) -o c_layer
//     ./c_layer 127.0.0.1:29500 0 2 & ./c_layer 127.0.0.1:29500 1 2
#include <stdio.h>
#include <stdlib.h>

#include <hmoe/hmoe.h>

enum { EXPERTS = 8, TOP_K = 2, HIDDEN = 64, TOKENS = 16 };

static void check(hmoe_status status) {
  if (status == HMOE_SUCCESS) return;
  fprintf(stderr, "%s (%s)\n", hmoe_last_error(), hmoe_status_name(status));
  exit(1);
}

static hmoe_matrix floats(float* data, int64_t rows, int64_t columns) {
  return (hmoe_matrix){.data = data, .rows = rows, .columns = columns, .type = HMOE_FLOAT32};
}

static void fill_at_random(float* values, int count) {
  for (int i = 0; i < count; ++i) values[i] = (float)rand() / (float)RAND_MAX;
}

/// Expert e multiplies its rows by e + 1, in place.
static void run_experts(const hmoe_inbox_info* arrived) {
  hmoe_plan_info plan = {.struct_size = sizeof plan};
  check(hmoe_plan_describe(arrived->plan, &plan));
  for (int64_t slot = 0; slot < plan.slots; ++slot) {
    for (int64_t i = 0; i < plan.host_counts[slot]; ++i) {
      float* const row = (float*)arrived->rows.data + (plan.host_offsets[slot] + i) * arrived->rows.stride;
      for (int column = 0; column < HIDDEN; ++column) row[column] *= (float)(plan.local_experts[slot] + 1);
    }
  }
}

/// Compares each output with the layer's definition.
static int count_wrong(const float* x, const int32_t* ids, const float* weights, const float* y) {
  const float tolerance = 1e-5F;  // a few roundings of values below EXPERTS
  int wrong = 0;
  for (int i = 0; i < TOKENS * HIDDEN; ++i) {
    float error = y[i];
    for (int j = i / HIDDEN * TOP_K; j < (i / HIDDEN + 1) * TOP_K; ++j)
      error -= weights[j] * (float)(ids[j] + 1) * x[i];
    wrong += !(-tolerance < error && error < tolerance);
  }
  return wrong;
}

int main(int argc, char** argv) {
  if (argc != 4) {
    fprintf(stderr, "usage: %s HOST:PORT RANK SIZE\n", argv[0]);
    return 2;
  }
  const int rank = atoi(argv[2]);
  const hmoe_dispatcher_options layer = {.struct_size = sizeof layer,
                                         .experts = EXPERTS,
                                         .top_k = TOP_K,
                                         .hidden = HIDDEN,
                                         .max_tokens = TOKENS};
  const hmoe_transport_options job = {.struct_size = sizeof job, .job_name = getenv("HMOE_JOB_NAME")};
  hmoe_executor* cpu = NULL;
  hmoe_transport* world = NULL;
  hmoe_dispatcher* moe = NULL;
  hmoe_inbox* inbox = NULL;
  check(hmoe_executor_create_host(1, &cpu));
  check(hmoe_transport_create_ucx(argv[1], rank, atoi(argv[3]), &job, &world));
  check(hmoe_dispatcher_create(cpu, world, &layer, &moe));
  check(hmoe_inbox_create(&inbox));

  float x[TOKENS * HIDDEN], y[TOKENS * HIDDEN], logits[TOKENS * EXPERTS], weights[TOKENS * TOP_K];
  int32_t ids[TOKENS * TOP_K];
  srand((unsigned)rank + 1);
  fill_at_random(x, TOKENS * HIDDEN);
  fill_at_random(logits, TOKENS * EXPERTS);
  const hmoe_matrix tokens = floats(x, TOKENS, HIDDEN), output = floats(y, TOKENS, HIDDEN);
  const hmoe_matrix scores = floats(logits, TOKENS, EXPERTS);
  const hmoe_routing routing = {.ids = {.data = ids, .rows = TOKENS, .columns = TOP_K, .type = HMOE_INT32},
                                .weights = floats(weights, TOKENS, TOP_K)};
  const hmoe_top_k mixtral = {.struct_size = sizeof mixtral, .renormalize = 1};
  hmoe_inbox_info arrived = {.struct_size = sizeof arrived};

  check(hmoe_route(cpu, &mixtral, &scores, &routing));
  check(hmoe_dispatch(moe, HMOE_PATH_DIRECT, &routing, &tokens, NULL, inbox));
  check(hmoe_inbox_describe(inbox, &arrived));
  run_experts(&arrived);
  check(hmoe_combine(moe, arrived.plan, &arrived.rows, &output, NULL));

  const int wrong = count_wrong(x, ids, weights, y);
  printf("rank %d: %d of %d outputs are wrong\n", rank, wrong, TOKENS * HIDDEN);
  hmoe_inbox_destroy(inbox);
  hmoe_dispatcher_destroy(moe);
  hmoe_transport_destroy(world);
  hmoe_executor_destroy(cpu);
  return wrong == 0 ? 0 : 1;
}
