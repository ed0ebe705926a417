/* Works until the file `end` exists. It takes a short read, a short write, EINTR or SIGCONT for a fatal
   error. Two threads compute, and pass each other records that are larger than a socket's buffer.
   Two more only wait, in calls that the kernel does not restart after a stop or a freeze. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

enum { RECORD = 1 << 20 };
static char sent[RECORD], received[RECORD];
static int ends[2];
static sigset_t resumed;

static void insist(int holds, const char *what) {
  if (!holds) perror(what), exit(1);
}

static void compute(void) {
  for (volatile int left = 5000000; left > 0; left--) continue;
}

static void *write_records(void *unused) {
  for (;; compute()) insist(write(ends[0], sent, RECORD) == RECORD, "write");
  return unused;
}

static void *wait_for_events(void *unused) {
  struct epoll_event event;
  epoll_wait(epoll_create1(0), &event, 1, -1);
  insist(0, "epoll_wait");
  return unused;
}

static void *wait_for_sigcont(void *unused) {
  sigwaitinfo(&resumed, NULL);
  insist(0, "sigwaitinfo");
  return unused;
}

int main(void) {
  pthread_t thread;
  sigaddset(&resumed, SIGCONT);
  sigprocmask(SIG_BLOCK, &resumed, NULL);
  socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
  pthread_create(&thread, NULL, write_records, NULL);
  pthread_create(&thread, NULL, wait_for_events, NULL);
  pthread_create(&thread, NULL, wait_for_sigcont, NULL);
  for (; access("end", F_OK); compute())
    insist(recv(ends[1], received, RECORD, MSG_WAITALL) == RECORD, "recv");
  return 0;
}
