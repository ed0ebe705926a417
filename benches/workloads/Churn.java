import java.util.stream.IntStream;

/** Sorts and boxes numbers on every CPU, so that the compiler's and the collector's threads work too. */
public class Churn {
    public static void main(String[] arguments) {
        long sum = IntStream.range(0, Integer.parseInt(arguments[0])).parallel().mapToLong(Churn::task).sum();
        System.out.println(sum);
    }

    private static long task(int seed) {
        return new java.util.Random(seed).ints(50_000).boxed().sorted().limit(100).mapToLong(n -> n).sum();
    }
}
