/* This model is portable C99: build @name@.c with your program, and link the maths library.
 *
 * Its memory is static, so it differs from the libraries that share the interface below:
 *  - There is one instance and one run at a time. Asking for a second gives TW_BUSY.
 *  - Tensors must be row-major and aligned to an element, and an output cannot overlap another tensor.
 *  - tw_run_allocating always fails, and `threads` has no effect.
 *  - It opens no file. Its weights are built in, unless TW_EXTERNAL_WEIGHTS is defined. Then give the
 *    contents of @name@.weights as `weights`, aligned to 8 bytes. They are not copied, so keep them.
 */
#define TW_ARENA_BYTES @arena@ /* of static memory that a run works in */
@external@
