// Runs its arguments, and stops itself on any SIGCHLD that says that they have stopped, however old.
#include <signal.h>
#include <stddef.h>
#include <sys/wait.h>
#include <unistd.h>

static void follow(int number, siginfo_t *info, void *context) {
  (void)number;
  (void)context;
  if (info->si_code == CLD_STOPPED) raise(SIGSTOP);
}

int main(int count, char **arguments) {
  struct sigaction action = {.sa_sigaction = follow, .sa_flags = SA_SIGINFO | SA_RESTART};
  sigaction(SIGCHLD, &action, NULL);
  if (count > 1 && fork() == 0) execvp(arguments[1], arguments + 1);
  return wait(NULL) < 0;
}
