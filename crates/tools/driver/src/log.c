/* NCCL's printf-style logger: formats a line and hands it to log.rs. */

#include <stdarg.h>
#include <stdio.h>

typedef void (*line_fn)(int level, const char *text);
typedef void (*logger_fn)(int level, unsigned long subsystems, const char *file, int line,
                          const char *format, ...);

static _Atomic line_fn deliver;

static void logger(int level, unsigned long subsystems, const char *file, int line,
                   const char *format, ...) {
  (void)subsystems, (void)file, (void)line;
  char text[1024]; /* NCCL cuts a line at this length too. */
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  deliver(level, text);
}

logger_fn fabtrace_driver_logger(line_fn to) {
  deliver = to;
  return logger;
}
