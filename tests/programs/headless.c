// Its main thread exits, and another lives on.
#include <pthread.h>
#include <unistd.h>

static void *rest(void *unused) {
  sleep(600);
  return unused;
}

int main(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, rest, NULL);
  pthread_exit(NULL);
}
