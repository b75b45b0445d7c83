/** As ONNX Runtime Web's, whose own may be passed. `data` is row-major. */
export interface Tensor<Data> {
  readonly data: Data;
  readonly dims: readonly number[];
  readonly type?: string;
}

/** ONNX Runtime Web's, whose type does not say what it holds. */
type AnyTensor = Tensor<unknown> & { readonly location: string };

export interface Inputs {
@inputs@}

export interface Outputs {
@outputs@}

/** A string among `dims` names a size that each run decides. */
export interface Port {
  readonly name: string;
  readonly type: string;
  readonly dims: readonly (number | string)[];
  /** The name of the typed array that holds its data. */
  readonly array: string;
}

export interface Options {
  /** The most to use. A page that is not cross-origin isolated has only one. */
  threads?: number;
  /** Where the weights are, or their file's contents. By default they lie beside the module. */
  weights?: string | URL | ArrayBuffer | Uint8Array;
  /** Called as the weights arrive, with bytes. */
  progress?: (loaded: number, total: number) => void;
}

export interface Model {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** What it runs on, for people. */
  readonly device: string;
  readonly threads: number;
  /** The results are new arrays. Runs take turns. */
  run(feeds: Inputs | Record<string, AnyTensor>): Promise<Outputs>;
  /** Frees its memory and its threads, once earlier runs have ended. */
  release(): Promise<void>;
}

export function load(options?: Options): Promise<Model>;
