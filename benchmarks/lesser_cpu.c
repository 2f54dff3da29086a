/* While it is on, this thread's CPUID instruction reports no AVX-512, AMX or AVX-VNNI. See arch_prctl(2). */
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct sigaction earlier;
static int intercept(int on) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, !on); }

static void answer(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  if (*(unsigned short *)registers[REG_RIP] != 0xA20F) return (void)sigaction(SIGSEGV, &earlier, 0);
  unsigned leaf = registers[REG_RAX], part = registers[REG_RCX], a, b, c, d;
  intercept(0);
  __cpuid_count(leaf, part, a, b, c, d);
  intercept(1);
  if (leaf == 7 && part == 0) b &= ~0xDC230000, c &= ~0x5842, d &= ~0x3C00100;
  if (leaf == 7 && part == 1) a = d = 0;
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

int show_lesser_cpu(int on) {
  if (on) sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, &earlier);
  int status = intercept(on);
  if (!on || status) sigaction(SIGSEGV, &earlier, 0);
  return status;
}
